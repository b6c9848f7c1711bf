// Hashes a file from many goroutines, while timers fire and the collector runs.
package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"
)

func main() {
	digests := make([][sha256.Size]byte, 100)
	var group sync.WaitGroup
	for index := range digests {
		group.Add(1)
		go func(index int) {
			defer group.Done()
			time.Sleep(time.Duration(index%7) * time.Millisecond)
			text, err := os.ReadFile(os.Args[1])
			if err != nil {
				panic(err)
			}
			if index%25 == 0 {
				runtime.GC()
			}
			digests[index] = sha256.Sum256(text[index:])
		}(index)
	}
	group.Wait()
	fmt.Printf("%x\n", digests)
}
