version: 1
why: >
  Nothing is made public. These leave their keys to OpenSSL, so its bindings serve them.
always: true
bindings:
  - { library: libpq, defines: PQconnectdb, serves: scram }
  - { library: libcurl, defines: curl_easy_init, serves: aws/sigv4 }
  # One process reads the key's file, and sends it to those that speak TLS.
  - { library: Dovecot, defines: [master_service_init, ssl_iostream_context_init_server], carries: true }
