"""A PostgreSQL server whose user `postgres` logs in by SCRAM, except to the database `plain`."""

from pathlib import Path

from lab.hosts import Host

DATA = "/run/postgres"
RULES = "local all all trust\nhost plain all all password\nhost all all all scram-sha-256\n"


class Postgres:
    def __init__(self, host: Host, password: str) -> None:
        self.host, self.programs = host, max(Path("/usr/lib/postgresql").glob("*/bin"))
        user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--init-groups"]
        host.run("install", "-d", "-o", "postgres", DATA)
        host.run(*user, self.programs / "initdb", "-N", "-E", "UTF8", "--locale=C", "-A", "trust", DATA)
        host.file(f"{DATA}/pg_hba.conf").write_text(RULES)
        server = host.spawn(*user, self.programs / "postgres", "-D", DATA, "-h", host.address, "-k", DATA)
        server.wait_for_output("ready to accept")
        self.ask(f"alter role postgres password '{password}'")

    def ask(self, query: str) -> str:
        return self.host.run(self.programs / "psql", "-At", "-h", DATA, "-U", "postgres", "-c", query).stdout
