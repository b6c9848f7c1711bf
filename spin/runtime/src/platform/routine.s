// Starts a routine that Rust can name. The file that follows this one ends by purging the macro.

.macro routine name
    .globl \name
    .hidden \name
\name:
.endm
