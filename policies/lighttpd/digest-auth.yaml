version: 1
why: >
  No hash loses its label: lighttpd compares the responses in constant time, and only the verdict is
  public. Control flow reveals whether the user exists in the realm, and where the user's line is in
  the file. The peer never sees the password or its hash, but it sees each response, and can test guesses
  at a weak password against a correct one, as any eavesdropper on digest authentication can.
functions:
  # It finds the user's line, and decodes the hash by branching on whether each character is a digit or a letter.
  - object: mod_authn_file.so
    symbol: mod_authn_file_htdigest_get
    calls: [fdevent_load_file, li_hex2bin]
    branches: true

  # The verdict, which is 0 or 1.
  - object: lighttpd
    symbol: ck_memeq_const_time_fixed_len
    public: i32(return)
