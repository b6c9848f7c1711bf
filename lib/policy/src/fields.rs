//! Every field of a policy, for the parser and the schema. `docs/policy.md` has the details.

use crate::schema::Type::{self, *};
use crate::schema::{Field, Record};

const NAMES: Type = List(&Text);
const PATH: Type = Pattern("^/");

pub const POLICY: Record = Record(
    "a policy",
    &[
        Field("version", Required(&Integer), "The version of the policy language, which is 1."),
        Field("home", Required(&Text), "The domain where programs start. It owns whatever no rule names."),
        Field(
            "cpu",
            NAMES,
            "A level such as x86-64-v3, then any further instruction sets, for programs to keep to.",
        ),
        DOMAINS,
        SECRETS,
        RESOURCES,
        Field("default", Choice(&["allow", "deny"]), "`deny` confines programs to the rules and to `allow`."),
        Field(
            "allow",
            List(&Of(&ALLOWANCE)),
            "What else of home's they may use, from `spin explain --allow`.",
        ),
        Field("include", NAMES, "Files with more domains, secrets and resources. A file's name may have *."),
    ],
);

pub const INCLUDED: Record = Record("an included file", &[DOMAINS, SECRETS, RESOURCES]);
const DOMAINS: Field = Field("domains", Named(&DOMAIN), "The parties, by name.");
const SECRETS: Field = Field("secrets", Named(&SECRET), "What must not leave its readers, by name.");
const RESOURCES: Field =
    Field("resources", List(&Of(&RULE)), "Rules that say who owns which files and sockets.");

pub const DOMAIN: Record = Record(
    "a domain",
    &[
        ADDRESS,
        KEY,
        Field("hosts", List(&Of(&HOST)), "Several hosts, in place of `address` and `key`."),
        Field("replicas", Integer, "How many Sprys may use its key at once, as pods do. The default is 1."),
        Field(
            "exclusive",
            Boolean,
            "`false` lets a process visit both this domain and others that say so. The default is true.",
        ),
        Field("timeout", Duration, "How long others wait for this domain. The default is 10s."),
        Field(
            "audit",
            Either(&Boolean, &Choice(&["off", "on", "sync"])),
            "Log each read and release of a secret here. `sync` waits for the disk.",
        ),
        Field("twins", Of(&TWINS), "Limits on the twins that visit this domain."),
        Field(
            "users",
            List(&Either(&Text, &Integer)),
            "Who may use this domain from home, besides root and whoever started Spry.",
        ),
    ],
);

pub const HOST: Record = Record("a host", &[ADDRESS, KEY]);
const ADDRESS: Field =
    Field("address", Pattern(":[0-9]+$"), "HOST:PORT of its Spry. Without one, it dials its peers.");
const KEY: Field = Field("key", Text, "Its public key, as `spry pubkey` prints it.");

pub const TWINS: Record = Record(
    "`twins`",
    &[
        Field("most", Integer, "How many each of home's hosts may have here. The default is 256."),
        Field("idle", Duration, "How long one is kept without a visit. The default is 10m."),
        Field("stay", Duration, "The longest visit. The default is 60s."),
        Field("memory", Pattern("^[0-9]+ *[KMG]iB$"), "The most that each may use. The default is 2GiB."),
    ],
);

pub const SECRET: Record = Record(
    "a secret",
    &[
        Field("owner", Required(&Text), "The domain that it belongs to."),
        Field("readers", NAMES, "Other domains that may hold its bytes."),
        Field(
            "visits",
            Choice(&["call", "process"]),
            "What goes to the owner: one call's input, which is the default, or the whole process.",
        ),
        Field(
            "release",
            List(&Either(&SummaryName, &Of(&RELEASE))),
            "Operations that its owner performs, or summaries whose outputs lose this secret's label.",
        ),
        Field(
            "addresses",
            Choice(&["secret", "public"]),
            "`public` lets its bytes choose addresses, which can give it away.",
        ),
        Field(
            "branches",
            Choice(&["secret", "public"]),
            "`public` lets control flow depend on it anywhere, which can give it away.",
        ),
        Field("env", NAMES, "Environment variables that hold it."),
        Field("stdin", Boolean, "Standard input holds it."),
        Field("peers", NAMES, "Whose processes may use it: domains by name, or single hosts by key."),
        Field("rate", Pattern("^[0-9]+ */"), "The most releases in a period, such as 100/s or 5000/10m."),
        Field("max_output", Integer, "The most bytes that one release may have."),
        Field("regions", NAMES, "The only regions for which `aws/sigv4` signs."),
        Field("services", NAMES, "The only services for which `aws/sigv4` signs."),
        Field("expires", Pattern("^[0-9]{4}-"), "When it ends, in UTC, such as 2030-01-31."),
        Field("revoked", Boolean, "Nothing may use it, and what twins kept of it is wiped."),
        Field(
            "code",
            NAMES,
            "The digests, from `spry digest`, of all the code that a twin may have to be given it.",
        ),
    ],
);

pub const RELEASE: Record = Record(
    "a release",
    &[
        Field("summary", Required(&SummaryName), "A shipped summary's name, or the path of your own."),
        Field("as", Text, "The secret that the output becomes, if it is not for everyone."),
    ],
);

pub const RULE: Record = Record(
    "a rule",
    &[
        FILES,
        LISTEN,
        CONNECT,
        Field("owner", Required(&Text), "The domain whose Spry performs the calls, or `creator`."),
        Field(
            "secret",
            Text,
            "What reads are labelled with. Without it, the resource is only pinned to its owner.",
        ),
        Field(
            "format",
            Choice(&["raw", "lines", "private-key", "ini", "env", "json", "pgpass"]),
            "Whether every byte is secret, all but line ends, only a key's secret numbers, or only some values.",
        ),
        Field("fields", NAMES, "With ini, env or json: the names whose values are secret."),
        Field("expose_private_keys", Boolean, "Private keys in these files may be read, with no label."),
        Field(
            "sample_for_copies",
            Boolean,
            "Other files are searched for only a sample of these secret ones.",
        ),
        Field("password", PATH, "The file that holds the password of an encrypted key."),
        Field("token", PATH, "A PKCS#11 module. Each file then holds the URI of a key in its token."),
        Field("accepts", NAMES, "Secrets whose bytes may be written here, besides the rule's own."),
        Field(
            "write",
            Boolean,
            "Visitors may change it. The default is false for a path, and true for a socket.",
        ),
        Field("user", Text, "The name or uid that the owner's Spry acts as."),
        Field(
            "access",
            Choice(&["migrate", "forward", "deny"]),
            "Whether the process moves, the call does, or it fails. Only `visits: process` makes moving the default.",
        ),
        Field("at", PATH, "The path on the owner's host, where it differs."),
        Field("fallback", PATH, "A file at home to read instead while the owner cannot be reached."),
        Field("guard", Of(&GUARD), "Conditions on reading, changing and deleting these files."),
    ],
);

const WHO: Type = Either(&Choice(&["never"]), &Of(&CONDITION));

pub const GUARD: Record = Record(
    "a guard",
    &[
        Field("read", WHO, "Who may read."),
        Field("change", WHO, "Who may make, write or replace a file, or change its attributes."),
        Field("delete", WHO, "Who may remove or rename one. The default is whoever may change it."),
        Field("append_only", Boolean, "It may only be made and appended to."),
        Field("frozen_until", Pattern("^[0-9]{4}-"), "Nothing changes before this time, in UTC."),
        Field("signed_by", Text, "The public key whose updates, from `spry sign`, alone may replace it."),
        Field("log", Boolean, "Every access goes in the audit log first."),
    ],
);

pub const CONDITION: Record = Record(
    "a condition",
    &[
        Field("peers", NAMES, "Domains, or the keys of their hosts."),
        Field("programs", NAMES, "Digests of whole programs, from the first line of `spry digest`."),
    ],
);

pub const ALLOWANCE: Record = Record(
    "an entry of `allow`",
    &[FILES, LISTEN, CONNECT, Field("write", Boolean, "The files may be changed.")],
);

const FILES: Field = Field("path", PATH, "An absolute path, in which * stops at / and ** does not.");
const LISTEN: Field = Field("listen", Text, "An address to bind, such as \"*:443\" or \"unix:/run/a.sock\".");
const CONNECT: Field = Field("connect", Text, "An address to connect to, such as \"10.0.0.1:5432\".");

/// The schema of a policy, or of a file that one includes.
pub fn json_schema(included: bool) -> String {
    if included { INCLUDED.document() } else { POLICY.document() }
}
