"""Where well-known services keep their credentials on a developer's machine."""

from typing import NamedTuple


class Provider(NamedTuple):
    variables: tuple[str, ...] = ()  # used if the first is set
    directory: str | None = None  # here, and in the pod
    files: tuple[str, ...] = ()  # those that exist are sent


PROVIDERS = {
    **{
        name: Provider((f"{name.upper()}_API_KEY",))
        for name in ("anthropic", "cohere", "langchain", "openai", "pinecone", "wandb")
    },
    "aws": Provider(directory="~/.aws", files=("config", "credentials")),
    "azure": Provider(
        directory="~/.azure",
        files=("azureProfile.json", "clouds.config", "config", "msal_token_cache.json"),
    ),
    "gcp": Provider(directory="~/.config/gcloud", files=("application_default_credentials.json",)),
    "github": Provider(directory="~/.config/gh", files=("hosts.yml",)),
    "huggingface": Provider(("HF_TOKEN",), "~/.cache/huggingface", ("token",)),
    "kubernetes": Provider(directory="~/.kube", files=("config",)),
    "lambda": Provider(directory="~/.lambda_cloud", files=("lambda_keys",)),
    "ssh": Provider(directory="~/.ssh", files=("id_rsa", "id_ecdsa", "id_ed25519")),
}
