version: 1
why: >
  Only the status code of a denial is released, which its client is sent anyway. The verdict is reached by
  branching, and so has no label: loading and evaluating the rules may branch on them, which shows how
  they are built. A rule set needs `addresses: public`, under which a table lookup drops the
  label: the other entries erase such results where they are temporary, and refuse the two operators that
  are known to keep them. Only the operators and actions that examples/both-sides names have been checked.
# A static program in which the compiler has put this in line would escape its refusal below.
defines:
  "libmodsecurity.so.3*": acmp_add_pattern
functions:
  # A ModSecurityIntervention starts with its status.
  - object: "libmodsecurity.so.3*"
    symbol: msc_intervention
    when: i32(return) != 0
    release: { at: arg1, size: 4 }

  # These parse and match by branching. Tables fold names to one case and write numbers in decimal, into strings that are soon freed.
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
    branches: true
  # It logs a denial, with the rule's id, from a buffer on the stack.
  - object: ngx_http_modsecurity_module.so
    symbol: ngx_http_modsecurity_process_intervention
    branches: true

  # operators::Pm::init. `@pm` keeps each letter of its phrases as `tolower` gave it, so its rule fails to
  # load. An operator's parameter is a std::string at offset 80.
  - object: "libmodsecurity.so.3*"
    symbol: _ZN11modsecurity9operators2Pm4initERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEPS7_
    refuse: { input: { at: "u64[arg0 + 80]", size: "u64[arg0 + 88]" }, return: 0 }

  # `@pmFromFile` would do the same. Nothing checks this result, so its rule loads without that phrase.
  - object: "libmodsecurity.so.3*"
    symbol: acmp_add_pattern
    refuse: { input: { at: arg1, size: arg4 }, return: -1 }

  # Machine code made from a pattern would be labelled, and could not run. Told that there is no JIT,
  # ModSecurity uses PCRE2's interpreter. A compiled pattern has its size at offset 72.
  - object: "libpcre2-8.so.0*"
    symbol: pcre2_jit_compile_8
    refuse: { input: { at: arg0, size: "u64[arg0 + 72]" }, return: -45 }
