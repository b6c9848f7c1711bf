version: 1
why: >
  The first 16 bytes of an `ssl_session_ticket_key` file are the key's name. They play no part in
  encryption, and nginx sends them in clear at the start of every ticket.
functions:
  - object: nginx
    symbol: ngx_ssl_session_ticket_keys
    scrub: true
  - object: nginx
    symbol: ngx_read_file
    within: ngx_ssl_session_ticket_keys
    when: "arg3 == 0 && (return == 48 || return == 80)"
    release: { at: arg1, size: 16 }
