version: 1
why: >
  The answer says which hours both have free, and nothing of any appointment. Whoever reads it learns, for
  each of their own free hours, whether the other is busy, so the policy gives it to those two alone.
functions:
  - symbol: common_hours
    release: { at: arg0, size: 168 }
