version: 1
why: >
  Nothing is made public. nginx copies its environment to the heap, where a twin has holes in place of the values. Whatever
  shared a page with those would keep the twin tracked.
always: true
functions:
  - { object: nginx, symbol: ngx_init_setproctitle, isolates: true }
