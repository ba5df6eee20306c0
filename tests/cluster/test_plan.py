"""How a second `kt install` amends the first, which needs no cluster."""

from aiokt._cluster.plan import GatewayOptions, amended
from aiokt.wire.schema.cluster import NamespaceDefaults


def test_an_option_left_out_is_kept_and_an_empty_one_is_reset():
    before = GatewayOptions(image="mine", storage="1Gi", pull_secrets=["a"], tls_secret="tls")
    after = amended(before, image=None, storage="", pull_secrets=[""], tls_secret="other")
    assert after == GatewayOptions(image="mine", tls_secret="other")


def test_an_empty_security_context_is_a_choice_and_empty_text_undoes_it():
    chosen = amended(NamespaceDefaults(), security_context={})
    assert chosen.security_context == {}
    assert amended(chosen, security_context="").security_context is None
