"""Each command, as a call on the agent."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, launch

from cfr_ray.agent import Agent
from cfr_ray.cli.key_commands import keys
from cfr_ray.cli.options import (
    INTO,
    ConfigOption,
    DomainsArgument,
    ExpertOption,
    ForceOption,
    MarkingInto,
    ReleaseOption,
    SchemaOption,
    SetOption,
    SkipOption,
    TeacherOption,
    command,
    overrides,
)
from cfr_ray.errors import InputError
from cfr_ray.results import Done, Result
from cfr_ray.runtime.process import wait_for_stop

app = Typer(
    help="Teach one frozen model new domains, one at a time, without forgetting.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


@command(app, agent="demo")
def demo(
    agent: Agent,
    data: Annotated[Path, Option(metavar="DIR", help="Where to write the demo's data.")] = Path(
        "cfr-demo-data"
    ),
) -> Result:
    """Learn three domains with real models, and see the earlier ones stay intact."""
    from cfr_ray.workflows.demo.steps import run_demo

    return run_demo(agent, data)


@command(app)
def learn(
    agent: Agent,
    data: DomainsArgument,
    config: ConfigOption = None,
    assignments: SetOption = None,
    adapter: Annotated[
        str | None, Option(metavar="PATH", help="Enrol this PEFT adapter, with no training.")
    ] = None,
    replace: Annotated[bool, Option("--replace", help="Train a known domain afresh.")] = False,
    extend: Annotated[
        bool, Option("--extend", help="Add rows or corrections to a domain.")
    ] = False,
    skip_bad_rows: SkipOption = False,
    new_answers: Annotated[
        bool, Option("--new-answers", help="With --extend: a label like a known one is no slip.")
    ] = False,
    teacher: TeacherOption = None,
) -> Result:
    """Learn domains in order, with one release each."""
    return agent.learn(
        *data,
        config=config,
        overrides=overrides(assignments),
        adapter=adapter,
        replace=replace,
        extend=extend,
        new_answers=new_answers,
        skip_bad_rows=skip_bad_rows,
        teacher=teacher,
    )


@command(app)
def ask(
    agent: Agent,
    text: Annotated[str, Argument(help="The question.")] = "",
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image. May be repeated.")
    ] = None,
    expert: ExpertOption = "auto",
    release: ReleaseOption = "champion",
    max_tokens: Annotated[int | None, Option(help="The longest answer.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")] = None,
    schema: SchemaOption = None,
    force: ForceOption = False,
    min_confidence: Annotated[
        float | None, Option(metavar="P", help="Refuse an answer that is less sure, from 0 to 1.")
    ] = None,
) -> Result:
    """Answer one question with the expert that the router picks."""
    return agent.ask(
        text,
        image or (),
        system=system,
        expert=expert,
        release=release,
        max_tokens=max_tokens,
        min_confidence=min_confidence,
        schema=schema,
        force=force,
    )


@command(app)
def predict(
    agent: Agent,
    file: Annotated[str, Argument(help="Rows to answer. For a folder, its test rows.")],
    out: Annotated[str, Option(metavar="F.jsonl|csv|xlsx", help="Where to write the answers.")],
    route_only: Annotated[bool, Option("--route-only", help="Choose experts only.")] = False,
    expert: ExpertOption = "auto",
    release: ReleaseOption = "champion",
    assignments: SetOption = None,
    schema: SchemaOption = None,
    force: ForceOption = False,
) -> Result:
    """Answer every row of a file, in input order."""
    changed = overrides(assignments)
    return agent.predict(
        file,
        out,
        expert=expert,
        route_only=route_only,
        release=release,
        overrides=changed,
        schema=schema,
        force=force,
    )


@command(app)
def label(
    agent: Agent,
    file: Annotated[str, Argument(metavar="[NAME=]DATA", help="Questions or images.")],
    out: Annotated[str, Option(metavar="F.jsonl", help="Where to write the rows, for `learn`.")],
    teacher: Annotated[str, Option(metavar="URL", help="The OpenAI-compatible API that answers.")],
    system: Annotated[
        str | None, Option(metavar="TEXT", help="Instructions for the teacher, such as the labels.")
    ] = None,
    schema: SchemaOption = None,
    assignments: SetOption = None,
) -> Result:
    """Have a teacher answer every row. Run it again to go on where it stopped."""
    changed = overrides(assignments)
    return agent.label(file, out, teacher=teacher, system=system, schema=schema, overrides=changed)


@command(app)
def serve(
    agent: Agent,
    host: Annotated[str, Option(help="Any but loopback needs a key.")] = "127.0.0.1",
    port: int = 8000,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Answer beyond loopback without a key.")
    ] = False,
    release: ReleaseOption = "champion",
    assignments: SetOption = None,
    upstream: Annotated[
        str | None, Option(metavar="URL", help="Let this vLLM server generate. No backbone loads.")
    ] = None,
    route_prefix: Annotated[
        str | None,
        Option(metavar="PATH", help="Serve under this path. Default: /, or /AGENT if / is taken."),
    ] = None,
    log: Annotated[
        str | None, Option(metavar="DIR", help="Keep requests and feedback here, for `cfr inbox`.")
    ] = None,
    learn: Annotated[
        bool, Option("--learn", help="Take fine-tuning jobs. The agent may then begin empty.")
    ] = False,
    config: ConfigOption = None,
    teacher: Annotated[
        str | None,
        Option(metavar="URL", help="Hand over to this OpenAI-compatible API, and learn from it."),
    ] = None,
) -> Result:
    """Serve an OpenAI-compatible endpoint that follows the champion."""
    changed = overrides(assignments) | ({"serve.allow_no_key": "true"} if allow_no_key else {})
    print("Starting the server…", file=sys.stderr)
    with agent.serve(
        host,
        port,
        release=release,
        overrides=changed,
        upstream=upstream,
        route_prefix=route_prefix,
        log=log,
        learn=learn,
        config=config,
        teacher=teacher,
    ) as url:
        places = f"Page: {url}/  API: {url}/v1" + (f"  Inbox: {url}/inbox" if log else "")
        print(f"Serving {agent.name}. {places}  Stop: Ctrl-C", file=sys.stderr)
        wait_for_stop()
    return Done(message="The server has stopped.")


@command(app)
def inbox(
    agent: Agent,
    log: Annotated[str, Argument(metavar="DIR", help="The log of `cfr serve --log`.")],
    out: Annotated[
        str | None, Option(metavar="FOLDER", help="Write files for `cfr learn` here.")
    ] = None,
    days: Annotated[float | None, Option(metavar="N", help="Read only the last N days.")] = None,
    release: ReleaseOption = "challenger",
    erase_user: Annotated[
        str | None,
        Option(metavar="ID", help="Delete this `user`'s requests, and write the rows learned."),
    ] = None,
) -> Result:
    """Show a log's corrections, doubtful answers, drift, and groups that may be new domains."""
    if erase_user is None:
        return agent.inbox(log, out=out, days=days, release=release)
    if days is not None or release != "challenger":
        raise InputError("--erase-user covers the whole log, so it takes no --days or --release.")
    return agent.erase_user(log, erase_user, out=out)


app.add_typer(keys, name="keys")


@command(app)
def evaluate(
    agent: Agent,
    data: Annotated[
        list[str] | None, Argument(metavar="[NAME=DATA]...", help="New test files to score.")
    ] = None,
    orders: Annotated[
        str | None, Option(metavar="all|N", help="Also try other learning orders.")
    ] = None,
    release: ReleaseOption = "champion",
    assignments: SetOption = None,
    rows: Annotated[
        str | None, Option(metavar="F.jsonl|csv", help="Write each test row with its answer.")
    ] = None,
    teacher: TeacherOption = None,
) -> Result:
    """Show each domain's accuracy after each stage, and the routing."""
    changed = overrides(assignments)
    return agent.evaluate(
        *data or (), release=release, orders=orders, overrides=changed, rows=rows, teacher=teacher
    )


@command(app)
def compare(
    agent: Agent,
    data: DomainsArgument,
    config: ConfigOption = None,
    assignments: SetOption = None,
    replay_rows: Annotated[int, Option(metavar="N", help="Rows that replay keeps a domain.")] = 20,
    skip_bad_rows: SkipOption = False,
    methods: Annotated[
        str | None,
        Option(metavar="A,B|all", help="Such as `o-lora,hide+replay`. `all` runs all that fit."),
    ] = None,
    learning_rates: Annotated[
        str | None,
        Option(metavar="R,R", help="Rates to try. Each method takes its best on validation rows."),
    ] = None,
) -> Result:
    """Measure the method beside its alternatives. No release is made."""
    return agent.compare(
        *data,
        config=config,
        overrides=overrides(assignments),
        replay_rows=replay_rows,
        methods=methods,
        learning_rates=learning_rates,
        skip_bad_rows=skip_bad_rows,
    )


@command(app)
def report(
    agent: Agent,
    out: Annotated[str, Option(metavar="F.html", help="Where to write the page.")],
    mistakes: Annotated[
        int, Option(metavar="N", help="Include each domain's N worst test rows.")
    ] = 0,
    release: ReleaseOption = "champion",
) -> Result:
    """Write a release's figures and plots as one HTML page."""
    return agent.report(out, release=release, mistakes=mistakes)


@command(app)
def status(agent: Agent, release: ReleaseOption = "champion") -> Result:
    """Show what the agent knows."""
    return agent.status(release=release)


@command(app)
def check(
    agent: Agent,
    data: DomainsArgument,
    config: ConfigOption = None,
    assignments: SetOption = None,
    samples: Annotated[bool, Option("--samples", help="List the rows as they are read.")] = False,
    skip_bad_rows: SkipOption = False,
) -> Result:
    """Read and check data, with no model loaded."""
    return agent.check(
        *data,
        config=config,
        overrides=overrides(assignments),
        samples=samples,
        skip_bad_rows=skip_bad_rows,
    )


@command(app)
def releases(agent: Agent) -> Result:
    """List the releases."""
    return agent.releases()


@command(app)
def promote(agent: Agent, release: Annotated[str, Argument(metavar="N")]) -> Result:
    """Make a release the champion, which is what is served."""
    return agent.promote(release)


@command(app)
def rollback(agent: Agent) -> Result:
    """Discard a waiting challenger or, if there is none, go back to the previous champion."""
    return agent.rollback()


@command(app)
def forget(
    agent: Agent,
    name: str,
    purge: Annotated[
        bool, Option("--purge", help="Also delete its files. Releases that hold it end.")
    ] = False,
    rows: Annotated[
        str | None, Option(metavar="FILE", help="Forget only these rows of a head's domain.")
    ] = None,
    assignments: SetOption = None,
    teacher: TeacherOption = None,
) -> Result:
    """Release the agent as if it had never learned a domain, or some of its rows."""
    return agent.forget(
        name, purge=purge, rows=rows, overrides=overrides(assignments), teacher=teacher
    )


@command(app)
def relabel(
    agent: Agent,
    domain: str,
    changes: Annotated[
        list[str], Argument(metavar="OLD=NEW...", help="A known NEW joins them. OLD= removes one.")
    ],
    assignments: SetOption = None,
    teacher: TeacherOption = None,
) -> Result:
    """Rename, join or remove a domain's answers, with no old data."""
    return agent.relabel(domain, *changes, overrides=overrides(assignments), teacher=teacher)


@command(app)
def reroute(agent: Agent, assignments: SetOption = None, teacher: TeacherOption = None) -> Result:
    """Solve the router again under other settings, from the stored moments."""
    return agent.reroute(overrides(assignments), teacher=teacher)


@command(app, kind=MarkingInto)
def merge(
    agent: Agent,
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="A B [C…] --into NAME [DATA...]",
            help="The domains, and after --into any rows to distil on. Those need no answers.",
        ),
    ] = None,
    into: Annotated[str | None, Option(metavar="NAME", help="The domain to make.")] = None,
    suggest: Annotated[bool, Option("--suggest", help="Only list the closest pairs.")] = False,
    assignments: SetOption = None,
    skip_bad_rows: SkipOption = False,
    teacher: TeacherOption = None,
) -> Result:
    """Release one expert in place of several."""
    if suggest and not (arguments or assignments):
        return agent.suggest_merges()
    if suggest or into is None or not arguments:
        raise InputError("Give A B --into NAME, or --suggest alone.")
    at = arguments.index(INTO)
    names, data = (arguments[:at], arguments[at + 1 :]) if at else (arguments[1:], [])
    return agent.merge(
        *names,
        into=into,
        data=data or None,
        overrides=overrides(assignments),
        skip_bad_rows=skip_bad_rows,
        teacher=teacher,
    )


@command(app)
def upgrade(
    agent: Agent,
    to: Annotated[str, Option(metavar="NEW_AGENT", help="The agent to make, in the same home.")],
    data: Annotated[
        list[str] | None,
        Argument(metavar="[NAME=DATA]...", help="A domain's data, where it has moved."),
    ] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    release: ReleaseOption = "champion",
    without: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave this domain out. May be repeated.")
    ] = None,
    skip_bad_rows: SkipOption = False,
    teacher: TeacherOption = None,
) -> Result:
    """Learn every domain again into a new agent, as for a new backbone."""
    return agent.upgrade(
        *data or (),
        to=to,
        config=config,
        overrides=overrides(assignments),
        release=release,
        without=without or (),
        skip_bad_rows=skip_bad_rows,
        teacher=teacher,
    )


@command(app)
def export(
    agent: Agent,
    folder: Annotated[str, Argument(metavar="DIR")],
    release: ReleaseOption = "champion",
    target: Annotated[
        str | None,
        Option("--for", metavar="vllm", help="Check that vLLM can run it, and print the command."),
    ] = None,
) -> Result:
    """Write a release as plain PEFT folders, the router and a manifest."""
    return agent.export(folder, release=release, target=target)


@command(app)
def gc(
    agent: Agent,
    keep: Annotated[int, Option(metavar="N", help="How many of the newest releases to keep.")],
) -> Result:
    """Delete old releases, and the artifacts that only they need."""
    return agent.gc(keep)


@command(app)
def ui(agent: Agent, port: int = 5000) -> Result:
    """Open MLflow's pages, to review releases."""
    with agent.ui(port) as url:
        print(f"MLflow: {url}  Stop: Ctrl-C", file=sys.stderr)
        if sys.stderr.isatty():
            launch(url)
        wait_for_stop()
    return Done(message="Stopped.")
