package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// heapFloor is the size below which a collection saves too little to be worth its time.
const heapFloor = 96 << 20

// keepHeapFloor retunes the collector after each cycle, unless the user has set GOGC.
// Rows pass through a small live heap, which by default would be collected dozens of times a second.
func keepHeapFloor() {
	if os.Getenv("GOGC") != "" {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	const smallest = 8 << 20 // the runtime scales its own 4 MiB minimum by the same percentage
	debug.SetGCPercent(max(100, int(100*heapFloor/max(smallest, live[0].Value.Uint64()))-100))
	runtime.AddCleanup(new([64]byte), func(struct{}) { keepHeapFloor() }, struct{}{})
}
