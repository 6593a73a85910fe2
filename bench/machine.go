package main

import (
	"fmt"
	"os"
	"runtime/debug"
	"time"
)

// machineCPU is how long all cores together have been busy, or 0 where there is no /proc.
// Servers and contenders share the cores, so it shows how close a run is to the machine's limit.
func machineCPU() time.Duration {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, interrupts, softInterrupts int64
	if _, err := fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &interrupts, &softInterrupts); err != nil {
		return 0
	}
	return time.Duration(user+nice+system+interrupts+softInterrupts) * 10 * time.Millisecond
}

// forgetPeakMemory matters on Linux, where a child's peak memory starts from its parent's.
func forgetPeakMemory() {
	debug.FreeOSMemory()
	_ = os.WriteFile("/proc/self/clear_refs", []byte("5"), 0) // at worst the child's figure is too high
}
