# Every host has this file. The CDN has all of tenants/, and each tenant has only its own file there.
# Replace each `key` with what `spry pubkey` prints on that host.
version: 1
home: cdn
domains:
  cdn: { address: "192.0.2.1:7401", key: "$cdn" }
include: tenants/*.yaml
