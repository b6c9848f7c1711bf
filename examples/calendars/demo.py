"""Five hosts, two calendars, and an answer for their owners alone."""

from lab import Lab
from lab.calendars import PEOPLE, Meeting
from lab.hosts import main


def run() -> None:
    with Lab(*Meeting.HOSTS) as lab:
        meeting = Meeting(lab)
        print(meeting.schedule(*PEOPLE, "office").stderr)
        for move in meeting.deployment.trace.moves():
            print(f"{move.source:>9} -> {move.destination:<9} {move.cause}")
        print()
        for name in (*PEOPLE, "office"):
            print(f"{name}'s inbox: {meeting.inbox(name)[:48].decode() or '(empty)'}")


if __name__ == "__main__":
    main(run)
