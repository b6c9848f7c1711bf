# The CDN runs a WebDAV server. The password file is the customer's secret. The tree stays on the customer's
# host too, but is not secret: the CDN sees the files that it serves.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn:      { address: "192.0.2.1:7401", key: "$cdn" }
  customer: { address: "192.0.2.2:7401", key: "$customer" }
secrets:
  passwords:
    owner: customer
    visits: process
    release: [lighttpd/digest-auth, nginx/basic-auth]
resources:
  - path: /run/customer/passwords
    owner: customer
    secret: passwords
  - path: /run/customer/dav/
    owner: customer
    write: true
    access: forward  # The customer's Spry makes these calls, and the server stays where it is.
