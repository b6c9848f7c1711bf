version: 1
why: >
  A response is made to be published. This releases each text that nginx builds from variables while it
  carries out a `return` directive: the body or URL, and the values of `add_header` too, even in a location
  that no client can reach. Home's configuration chooses the variables, so a script must put nothing in any
  variable that it would keep from a client. What it logs, throws or puts in `headersOut` keeps its label.
  Compiling and running the script may branch on it. All that njs allocates stays with the owner, so of the
  script's logic home sees only what the script asks nginx to do.
functions:
  # It only marks where the next entry applies.
  - object: nginx
    symbol: ngx_http_send_response
    scrub: true

  # It runs the script, and fills an ngx_str_t: a length, then a pointer.
  - object: nginx
    symbol: ngx_http_complex_value
    within: ngx_http_send_response
    branches: true
    when: return == 0
    release: { at: "u64[arg2 + 8]", size: "u64[arg2]" }

  # The length of a variable's text, labelled when it counts a number's digits, and its address. nginx allocates by
  # the length, so it shows in the addresses of what follows.
  - object: ngx_http_js_module.so
    symbol: ngx_http_js_variable_set
    strings: 'async operation inside "%V" variable handler'
    resident: true
    when: return == 0
    public: [{ at: arg1, size: 4 }, { at: arg1 + 8, size: 8 }]

  # It makes the machine that each request copies, and compiles the script for it.
  - object: ngx_http_js_module.so
    symbol: ngx_js_init_conf_vm
    resident: true
  - object: ngx_http_js_module.so
    symbol: njs_vm_compile
    branches: true

  # Each list here has the names of njs 0.7 and of 0.8.
  - object: ngx_http_js_module.so
    symbol:
      - njs_vm_clone
      - njs_vm_bind
      - njs_vm_start
      - njs_vm_external_create
      - njs_vm_invoke
      - njs_vm_execute_pending_job
      - ngx_njs_clone
      - ngx_js_call
      - ngx_js_retval
    resident: true

  # nginx calls these when it has sent the response, which would take a second trip.
  - object: ngx_http_js_module.so
    symbol: [njs_vm_waiting, njs_vm_posted, njs_vm_pending, njs_vm_destroy]
    resident: true
    postpone: true
    branches: true
  # A machine with a timer or a subrequest must be destroyed while its request still exists.
  - object: ngx_http_js_module.so
    symbol: [njs_vm_add_event, njs_vm_enqueue_job]
    resident: true
    postpone: false

  # A request's pool has pointers into the heap, which are holes at home. `free` erases those only in tracked code, and
  # if they stayed, whatever was next given that memory would run tracked.
  - object: nginx
    symbol: ngx_destroy_pool
    scrub: true

  # What nginx and OpenSSL allocate is theirs, even if the script has called them.
  - object: nginx
    symbol: [ngx_alloc, ngx_memalign]
    resident: false
  - object: "libcrypto.so.3*"
    symbol: [CRYPTO_malloc, CRYPTO_zalloc, CRYPTO_realloc]
    resident: false
