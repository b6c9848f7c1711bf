/* Libraries loaded while the program runs. */
#include "guest.h"
#include <dlfcn.h>

SCENARIO(load_and_unload) {
    const char *names[] = {"cbrt", "exp", "cos"};
    for (int round = 0; round < 3; round++) {
        void *library = dlopen("libm.so.6", RTLD_LAZY);
        CHECK(library);
        double (*function)(double) = dlsym(library, names[round]);
        CHECK(function);
        printf("%s(8) = %.9f\n", names[round], function(8));
        CHECK(dlclose(library) == 0);
    }
}
