# The scheduler may read two calendars. What it makes of them is for their owners alone.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: office
domains:  # One process visits all four peers, so each agrees that the others may see what is not secret.
  office:    { address: "192.0.2.1:7401", key: "$office" }
  scheduler: { address: "192.0.2.2:7401", key: "$scheduler", exclusive: false }
  alice:     { address: "192.0.2.3:7401", key: "$alice", exclusive: false }
  bob:       { address: "192.0.2.4:7401", key: "$bob", exclusive: false }
  charlie:   { address: "192.0.2.5:7401", key: "$charlie", exclusive: false }
secrets:
  alice-calendar: { owner: alice, visits: process, readers: scheduler, release: { summary: ./common-hours.yaml, as: meeting } }
  bob-calendar:   { owner: bob,   visits: process, readers: scheduler, release: { summary: ./common-hours.yaml, as: meeting } }
  meeting:        { owner: scheduler, visits: process, readers: [alice, bob] }
resources:
  - { path: /run/alice/calendar, owner: alice, secret: alice-calendar }
  - { path: /run/bob/calendar,   owner: bob,   secret: bob-calendar }
  - { path: /run/alice/inbox,    owner: alice,   write: true, accepts: meeting }
  - { path: /run/bob/inbox,      owner: bob,     write: true, accepts: meeting }
  - { path: /run/charlie/inbox,  owner: charlie, access: migrate, write: true }
