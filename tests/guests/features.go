// Prints the instruction sets that Go's runtime will use, from the variables that compiled code consults.
package main

import (
	"debug/elf"
	"fmt"
	"os"
	"unsafe"
)

func main() {
	names := map[string]string{"runtime.x86HasFMA": "go:fma", "runtime.x86HasPOPCNT": "go:popcnt"}
	file, _ := elf.Open(os.Args[0])
	symbols, _ := file.Symbols()
	for _, symbol := range symbols {
		if name, found := names[symbol.Name]; found && *(*bool)(unsafe.Pointer(uintptr(symbol.Value))) {
			fmt.Println(name)
		}
	}
}
