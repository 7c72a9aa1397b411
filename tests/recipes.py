"""Recipe fragments that several test files share."""

import json
from pathlib import Path

PLUGINS = Path(__file__).with_name("plugins.py")
NO_MODELS = ["mixes=null", "train=null", "evaluate=null"]


def make_plugin_spec(kind, **arguments):
    return {"use": f"{PLUGINS}:{kind}", **arguments}


def make_estimators_override(*specs):
    return f"score.estimators={json.dumps(specs)}"


def make_set_flags(overrides):
    return [argument for override in overrides for argument in ("--set", override)]
