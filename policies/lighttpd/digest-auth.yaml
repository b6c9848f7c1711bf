version: 1
why: >
  Nothing loses its label: lighttpd compares the responses in constant time, and branches on the result.
  Control flow reveals that verdict, whether the user exists in the realm, and where the user's line is in
  the file. The peer never sees the password or its hash, but it sees each response, and can test guesses
  at a weak password against a correct one, as any eavesdropper on digest authentication can.
functions:
  # It branches on whether each character of the stored hash is a digit or a letter.
  - object: lighttpd
    symbol: li_hex2bin
    scrub: true
