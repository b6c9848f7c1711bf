/* A C++ exception, for traces.c. */
extern "C" void throw_seven() { throw 7; }

extern "C" int catch_number(void (*body)()) {
    try {
        body();
    } catch (int number) {
        return number;
    }
    return 0;
}
