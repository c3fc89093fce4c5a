"""The backend's `commit`."""

from ...interface.commit import Commit, commit_or_undo
from .runtime import runtime_for


def commit_as_one_graph(commit: Commit) -> None:
    """In lazy mode it would otherwise join the caller's graph, which no warm-up has seen."""
    runtime = runtime_for(commit.steps.device)
    runtime.end_graph()
    commit_or_undo(commit, runtime.end_graph)
