version: 1
why: >
  A response is made to be published. This releases each text that nginx builds from variables while it
  carries out a `return` directive: the body or URL, and the values of `add_header` too, even in a location
  that no client can reach. Home's configuration chooses the variables, so a script must put nothing in any
  variable that it would keep from a client. What it logs, throws or puts in `headersOut` keeps its label.
  Compiling and running the script may branch on it, which shows its logic.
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

  # The length of a variable's text, labelled when it counts a number's digits. nginx allocates by it, so
  # it shows in the addresses of what follows.
  - object: ngx_http_js_module.so
    symbol: ngx_js_retval
    when: return == 0
    public: { at: arg2, size: 8 }

  # The parser's frames hold what it looked up by the script's characters.
  - object: ngx_http_js_module.so
    symbol: njs_vm_compile
    branches: true
