"""The `import` command."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.cli import flags
from trimtab.cli.flags import Result
from trimtab.sb3.importing import import_sb3
from trimtab.spaces.observations import figure


def import_model(words: Sequence[str]) -> Result:
    purpose = "Turn a PPO, SAC, TD3 or DDPG model of Stable-Baselines3 into a policy file."
    parser = flags.command_parser("import", "MODEL FILE --env ENV [options]", purpose)
    parser.add_argument("model", type=Path, help="its zip, or a run folder of RL Zoo")
    parser.add_argument("out", type=Path, metavar="file", help=".safetensors")
    parser.add_argument("--env", required=True, help="its environment, inside any wrappers")
    pairs = {"nargs": "+", "action": flags.KeyValues, "metavar": "KEY=VALUE"}
    parser.add_argument("--env-kwargs", help="its arguments", **pairs)  # type: ignore[arg-type]
    meaning = "what VecNormalize.save wrote, or none"
    parser.add_argument("--vecnormalize", metavar="FILE", help=meaning)
    meaning = "import even if the observations have other bounds than in training"
    parser.add_argument("--accept-changed-env", action="store_true", help=meaning)
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")
    options = vars(parser.parse_args(words))
    del options["json"]
    about = import_sb3(**options).about
    origin = about["imported"]
    held = f", with the statistics of {origin['vecnormalize']}" if "vecnormalize" in origin else ""
    print(f"Wrote {options['out']}: {about['algorithm'].upper()} of {origin['library']}{held}.")
    if "return" in origin:
        text = f"Its last training episodes returned {figure(origin['return'])}."
        print(f"{text} If trimtab eval finds far less, a wrapper or VecNormalize is missing.")
    return {"files": [str(options["out"])], **about}
