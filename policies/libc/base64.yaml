version: 1
why: >
  What this unlabels, Spry has already told every domain: the public skeleton of a key file, on an exact
  match. The decoder of libresolv, which OpenSSH has a copy of, finds each digit's value by searching the
  alphabet. A search that the compiler has put in line is a copy by branching, which would leave no label at all.
always: true
stand_ins: true
functions:
  - symbol: __b64_pton
    derives:
      input: { at: arg0, size: strlen(arg0) }
      output: { at: arg1, size: "arg2 * (arg1 != 0)" }
    skeleton: { at: arg1, size: "i32(return)" }
