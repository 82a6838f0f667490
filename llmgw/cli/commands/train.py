import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from llmgw.cli import options
from llmgw.cli.render.jobs import resolved
from llmgw.cli.render.output import as_json
from llmgw.model.errors import LlmgwError
from llmgw.model.text import no_job

EXAMPLE = "llmgw train show tone"
VERBS = {
    "list": "the jobs and their states",
    "show": "one job, with its loss curve",
    "render": "a job with its runtime merged in; contacts no node",
    "example": "one training example as the model will see it; contacts no node",
    "logs": "what its trainers printed",
    "download": "save its artifact",
    "cancel": "end it, or keep it from starting",
    "retry": "run a failed or cancelled job again",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("verb", choices=VERBS, help=". ".join(f"{verb}: {what}" for verb, what in VERBS.items()))
    parser.add_argument("job", metavar="JOB", nargs="?", help="its name, or an earlier run's id")
    options.add_source(parser)
    options.add_json(parser)
    options.add_log_flags(parser)
    parser.add_argument("--all", action="store_true", help="list earlier runs too")
    parser.add_argument("--line", metavar="N", type=int, help="the line of the example to show (default: the first)")
    parser.add_argument("--out", metavar="DIR", type=Path, help="where to download to (default: the job's name)")


def run(args: Namespace) -> None:
    if args.verb != "list" and not args.job:
        raise LlmgwError(f"name the job: llmgw train {args.verb} JOB")
    if args.verb not in ("render", "example"):
        from llmgw.cli import training

        training.run(args)
        return
    desired = options.read_config(args)
    jobs = desired.job_named
    if args.job not in jobs:
        raise LlmgwError(no_job(args.job, jobs))
    if args.verb == "example":
        from llmgw.cli.example import show_example

        show_example(desired, jobs[args.job], args)
    elif args.json:
        sys.stdout.write(as_json(resolved(jobs[args.job])))
    else:
        import json

        import yaml

        settings = json.loads(as_json(resolved(jobs[args.job])))
        shown = {key: value for key, value in settings.items() if value or (key, value) == ("gpu", {})}
        sys.stdout.write(yaml.safe_dump(shown, sort_keys=False, default_flow_style=None, width=120))
