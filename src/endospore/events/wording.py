"""Events in words, for whoever watches a run."""

from __future__ import annotations

from endospore.events import kinds

_FAULT_WORDS = {
    "death": "died",
    "hang": "hangs",
    "bad-step": "had a bad step",
    "corruption": "had corrupt data",
    "hardware": "failed a test of the hardware",
}


def describe(event: kinds.Event, *, in_job: bool = True) -> str | None:
    """One line for the operator, or None for a routine event. Without `in_job`, a fault has no step."""
    match event:
        case kinds.FaultEvent():
            who = f"rank{'s' * (len(event.ranks) > 1)} {', '.join(map(str, event.ranks))}"
            then = "" if event.response == "recover" else f"; response: {event.response}"
            when = f" at step {event.step}" if in_job else ""
            return f"{who} {fault_words(event.kind)}{when} ({event.detail}){then}"
        case kinds.RecoveredEvent():
            caveat = f"; {_not_exact(event.cause)}" if event.exact is False else ""
            return (
                f"recovered in {event.duration_s:.2f} s from {source_words(event.source)}; "
                f"step {event.step + 1} is next, steps lost: {event.steps_lost}{caveat}"
            )
        case kinds.RestoredEvent():
            return f"resumed from the checkpoint of step {event.step}"
        case kinds.LastBreathEvent():
            return f"wrote a last-breath checkpoint of step {event.step}"
        case kinds.NodeJoinedEvent():
            return f"a node has joined from {event.host}, which makes {event.nodes}"
        case kinds.NodeLostEvent():
            return f"the node at {event.host} is lost ({event.detail})"
        case kinds.NewHeadEvent():
            return f"the launcher at {event.host} has taken over. New nodes join at its port {event.port}"
        case kinds.ResizedEvent(nodes=nodes):
            return f"going on with {event.world_size} ranks on {nodes} node{'s' * (nodes > 1)}"
        case kinds.RestartEvent():
            return "restarting every worker" + (f" ({event.detail})" if event.detail else "")
        case kinds.StragglerEvent(rank=rank, factor=factor):
            return f"rank {rank} is a straggler: it works {factor:.1f} times as long as the others"
        case kinds.StopEvent():
            return "stopping after the step in flight"
        case kinds.EndEvent(stopped=True):
            return f"stopped after step {event.step}"
        case kinds.WarningEvent():
            return event.message
    return None


def inexactness(event: kinds.Event) -> str | None:
    """Why the run may differ from an undisturbed one, if this event says so, and else None."""
    match event:
        case kinds.RecoveredEvent(exact=False):
            return f"the recovery to step {event.step} was {_not_exact(event.cause)}"
        case kinds.WarningEvent() if event.cause:
            return event.message
    return None


def fault_words(kind: str) -> str:
    """What a rank did in a fault of this kind, such as "died"."""
    return _FAULT_WORDS.get(kind, f"had a {kind} error")


def source_words(source: str) -> str:
    """Where a recovery took its state from, such as "a snapshot"."""
    return {"live": "live state", "setup": "the start"}.get(source, f"a {source}")


def _not_exact(cause: str) -> str:
    return f"not exact: {cause or 'the cause is unknown'}"


def printable(text: object) -> str:
    """`text` with its control characters escaped, so that users' errors and files cannot steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
