"""Secrets with several readers, and a release that names who may read its output."""

from guest import PEER, THIRD, Trial

from lab import Lab
from lab.calendars import PEOPLE, Meeting
from lab.deployment import CAPTURE
from lab.hosts import may_vanish


def pieces(secret):
    """Stretches long enough not to occur by chance, although a calendar is mostly regular."""
    return [secret[start : start + 24] for start in range(len(secret) - 23)]


def test_the_answer_reaches_the_two_whose_calendars_made_it():
    with Lab(*Meeting.HOSTS) as lab:
        meeting = Meeting(lab)
        outcome = meeting.schedule(*PEOPLE, "office")
        hours = zip(*meeting.calendars.values(), strict=True)
        answer = b"".join(b"n" if one or other else b"y" for one, other in hours)
        assert b"y" in answer
        assert [meeting.inbox(name) for name in (*PEOPLE, "office")] == [answer, answer, b"", b""]
        assert outcome.returncode == 1
        refusals = [line for line in outcome.stderr.splitlines() if line.startswith("spin: refused write")]
        assert len(refusals) == 2 and all('"meeting"' in line for line in refusals)

        def contents(host):
            for path in host.own_files():
                with may_vanish(path):
                    yield path.read_bytes()

        def holders(secret):
            """Those whose files, or whose decrypted messages, have any of it."""
            return {
                host.name
                for host in lab.hosts
                for content in contents(host)
                if any(piece in content for piece in pieces(secret))
            }

        assert all(host.file(CAPTURE).stat().st_size for host in lab.hosts)
        # The scheduler gets its bytes in parcels, which even a capture shows sealed.
        assert holders(meeting.calendars["alice"]) == {"alice"}
        assert holders(meeting.calendars["bob"]) == {"bob"}
        assert holders(answer) == {"alice", "bob"}
        # The control: what is not secret, such as the paths in its arguments, reaches every domain visited.
        assert holders(b"/run/alice/calendar\0/run/bob/calendar") >= {"scheduler", *PEOPLE}
        visits = [move.destination for move in meeting.deployment.trace.moves() if move.source == "office"]
        assert visits.count("scheduler") == 2


def test_a_process_visits_one_peer_unless_both_agree_to_share(tmp_path):
    trial = Trial(tmp_path)
    files = [trial.file(owner, f"{owner}\n".encode()) for owner in (PEER, THIRD)]
    for file in files:
        trial.rule(path=file, owner=file.name)
    assert trial.spin("on-demand", "cat", *files).stdout == b"customer\npartner\n"

    trial.domains[PEER] = {}
    for first, second in (files, files[::-1]):
        outcome = trial.spin("on-demand", "cat", first, second)
        assert (outcome.status, outcome.stdout) == (125, first.read_bytes())
        assert outcome.reports(PEER, THIRD, "`exclusive: false`") and not outcome.visits(second.name)
    assert trial.spin("on-demand", "sh", "-c", 'cat "$0"; cat "$1"', *files).status == 0
