version: 1
why: >
  Nothing is made public. These servers wait in epoll, call SSL_do_handshake again after SSL_ERROR_WANT_READ, neither
  read nor write a connection before its handshake is done, and have no callback that minds which stack it is on.
  SSL_accept, SSL_connect and SSL_read_early_data all go through SSL_do_handshake.
always: true
suspends:
  # Debian's redis-server is a link to redis-check-rdb.
  programs: [nginx, haproxy, redis-server, redis-check-rdb]
  # Sentinel starts a handshake, and leaves the rest of it to SSL_read and SSL_write.
  unless: [redis-sentinel, --sentinel]
  objects: [libssl.so.3*, libcrypto.so.3*]
  function: { symbol: SSL_do_handshake, return: -1 }
  reason: { symbol: SSL_get_error, return: 2 }
  source: SSL_get_rbio
  read: BIO_read
  ends: [SSL_free, SSL_clear]
  tidy: ERR_clear_error
