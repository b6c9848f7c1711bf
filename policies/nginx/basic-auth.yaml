version: 1
why: >
  No salt or hash loses its label: nginx branches on whether the hashes are equal. Control flow reveals
  that verdict, whether the user exists, where the user's line is in the file, its kind of hash and its
  cost, and how many characters of the two hashes agree. Only the position, the kind and the cost are
  unlabelled here. The count is of use only with the salt, which is secret, so only salted kinds are let
  through, and a salt must be random and of full length. The peer sees the password that a client sends, as
  any proxy would.
functions:
  # It finds the user's line, has the password hashed, and compares the two.
  - object: nginx
    symbol: ngx_http_auth_basic_handler
    strings: 'user "%V" was not found in "%s"'
    calls: [ngx_http_auth_basic_user, ngx_read_file]
    branches: true

  # Debian 12 compiles the parser to conditional moves, so where the hash starts comes out labelled. This
  # is the instruction after the move that puts it in r9. A build that branches there, as Debian 13's does, needs none.
  - object: nginx
    symbol: ngx_http_auth_basic_handler
    code: 0f94c3 4883c501 4839ca 72?? 0f1f440000 4531ed 83fb01 0f84???????? 4d01f7
    public_input: arg5

  # Hashing branches on the salt and on the rounds' results. The kinds are $apr1$, $1$, $5$, $6$ and
  # bcrypt's $2. For any other, such as {PLAIN} or {SHA}, the size is 1 and the request fails.
  - object: nginx
    symbol: ngx_crypt
    scrub: true
    refuse:
      input:
        at: arg2
        size: >
          !(u32[arg2] == 0x72706124 || u16[arg2] == 0x3124 || u16[arg2] == 0x3524
          || u16[arg2] == 0x3624 || u16[arg2] == 0x3224)
      return: -1

  # libcrypt steps over the kind, and any "rounds=" with its first digit, by conditional moves too.
  - object: nginx
    symbol: ngx_libc_crypt
    within: ngx_crypt
    public_input: { at: arg2, size: "3 + 8 * (u64[arg2 + 3] << 8 == 0x3d73646e756f7200)" }
