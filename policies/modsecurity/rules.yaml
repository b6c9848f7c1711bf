version: 1
why: >
  Only the status code of a denial is released, which its client is sent anyway. The verdict is reached by
  branching, and so has no label: loading and evaluating the rules may branch on them. All that ModSecurity
  allocates stays with the rules' owner, so another domain sees their verdicts and how many rules there are.
defines:
  "libmodsecurity.so.3*": acmp_add_pattern
functions:
  # A ModSecurityIntervention starts with its status.
  - object: "libmodsecurity.so.3*"
    symbol: msc_intervention
    when: i32(return) != 0
    release: { at: arg1, size: 4 }

  # These parse and match by branching, and free by what they have parsed.
  - object: "libmodsecurity.so.3*"
    symbol:
      - msc_rules_add_file
      - msc_process_connection
      - msc_process_uri
      - msc_process_request_headers
      - msc_process_request_body
      - msc_process_response_headers
      - msc_process_response_body
      - msc_process_logging
      - msc_transaction_cleanup
      - msc_rules_merge
      - msc_rules_cleanup
    branches: true
    resident: true
  # The rest of what nginx calls, so that all of a rule set and of a transaction is in one heap.
  - object: "libmodsecurity.so.3*"
    symbol:
      - msc_init
      - msc_cleanup
      - msc_create_rules_set
      - msc_rules_add
      - msc_new_transaction
      - msc_new_transaction_with_id
      - msc_add_n_request_header
      - msc_add_n_response_header
      - msc_append_request_body
      - msc_append_response_body
      - msc_request_body_from_file
      - msc_update_status_code
    resident: true
  # It logs a denial, with the rule's id, from a buffer on the stack.
  - object: ngx_http_modsecurity_module.so
    symbol: ngx_http_modsecurity_process_intervention
    branches: true
    resident: true
  # What nginx allocates is its own.
  - object: nginx
    symbol: [ngx_alloc, ngx_memalign]
    resident: false

  # Machine code made from a pattern would be labelled, and could not run. Told that there is no JIT,
  # ModSecurity uses PCRE2's interpreter. A compiled pattern has its size at offset 72.
  - object: "libpcre2-8.so.0*"
    symbol: pcre2_jit_compile_8
    refuse: { input: { at: arg0, size: "u64[arg0 + 72]" }, return: -45 }
