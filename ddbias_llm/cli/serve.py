"""`ddbias serve`"""

import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ddbias_llm.cli.label_page import MAX_PORT
from ddbias_llm.cli.models import ModelOptions
from ddbias_llm.cli.options import with_groups
from ddbias_llm.cli.source import REVISIONS
from ddbias_llm.errors import InputError


@with_groups
def serve(
    *,
    fit: Annotated[Path, Argument(help="A folder that `ddbias fit` saved.")],
    host: Annotated[str, Option(help="0.0.0.0 lets in other machines, and needs DDBIAS_SERVE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=MAX_PORT, help="0 takes any free one.")] = 8000,
    score_pattern: Annotated[str | None, Option(help="A regular expression whose group is the score.")] = None,
    loading: ModelOptions,
) -> None:
    """Answer requests for corrected predictions over HTTP, from a saved fit."""
    from ddbias_llm.pipeline import DDbiasPipeline, steps_of
    from ddbias_llm.serving.app import make_app
    from ddbias_llm.serving.predictor import Predictor
    from ddbias_llm.web import listen

    arguments = loading.arguments()
    revisions = [arguments.pop(name) for name in REVISIONS]
    if any(revisions):
        raise InputError("A saved fit names its own revisions; leave out --revision and --embedder-revision.")
    with listen(host, port) as listener:
        pipe = DDbiasPipeline.load(fit, score_pattern=score_pattern, **arguments)
        predictor = Predictor(steps_of(pipe))
        app = make_app(predictor, listener.host_names, listener.token)
        lines = [
            f"Serving {fit} at {listener.url}/predict",
            f"Each row needs: {', '.join(predictor.fields.needed)}. Ctrl+C stops, once what was accepted is answered.",
        ]
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an orderly stop has the exit status 0
        listener.run(app, "\n".join(lines), seconds_to_finish=None)
