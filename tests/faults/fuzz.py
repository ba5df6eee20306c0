"""Fuzz a parser for a minute: `python tests/faults/fuzz.py {channel,manifest,spec} [libFuzzer's flags]`.

It needs `pip install atheris`. The corpus grows in `.fuzz/`, where an input that fails is saved too.
"""

import sys
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))
with atheris.instrument_imports(include=["aiokt"]):
    from support.faults.parsers import SEEDS


def main(name="", *flags):
    checks = {check.__name__: check for check in SEEDS}
    if name not in checks:
        sys.exit(__doc__)
    corpus = ROOT / ".fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[checks[name]]):
        (corpus / f"seed-{number}").write_bytes(seed)
    defaults = ["-max_total_time=60", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], checks[name])
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
