version: 1
why: >
  No hash loses its label: lighttpd compares the responses in constant time, and branches on the result.
  Control flow reveals that verdict, whether the user exists in the realm, and where the user's line is in
  the file. The peer never sees the password or its hash, but it sees each response, and can test guesses
  at a weak password against a correct one, as any eavesdropper on digest authentication can.
functions:
  # It finds the user's line, and decodes the hash by branching on whether each character is a digit or a letter.
  # These are Debian 12's builds.
  - object: mod_authn_file.so
    symbol: mod_authn_file_htdigest_get
    code: 4157 4156 4155 4989d5 4154 55 4889f5 53 4889fb 4883ec58 64488b042528000000 4889442448
    branches: true

  # The branch on the verdict.
  - object: mod_auth.so
    symbol: mod_auth_check_digest
    code: 0f84???????? 488bab30020000 488b9424c0010000 488bb424b8010000 4889ef e8???????? 488b7500 31c9
    public_input: flags
