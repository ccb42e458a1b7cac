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
    """What an operator should be told of an event, if anything. Only a job has steps."""
    match event:
        case kinds.FaultEvent(ranks=ranks):
            who = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
            what = _FAULT_WORDS.get(event.kind, f"had a {event.kind} error")
            then = "" if event.response == "recover" else f"; response: {event.response}"
            when = f" at step {event.step}" if in_job else ""
            return f"{who} {what}{when} ({event.detail}){then}"
        case kinds.RecoveredEvent():
            source = {"live": "live state", "setup": "the start"}.get(event.source, f"a {event.source}")
            return (
                f"recovered in {event.duration_s:.2f} s from {source}; step {event.step + 1} is next, "
                f"steps lost: {event.steps_lost}" + ("" if event.exact else f"; {not_exact(event.cause)}")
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
    """What an event says of the run no longer matching an undisturbed one, if anything."""
    match event:
        case kinds.RecoveredEvent(exact=False):
            return f"the recovery to step {event.step} was {not_exact(event.cause)}"
        case kinds.WarningEvent() if " is not exact" in event.message:
            return event.message
    return None


def not_exact(cause: str) -> str:
    return f"not exact: {cause or 'the cause is unknown'}"


def printable(text: object) -> str:
    """Text from users' errors and files must not steer a terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
