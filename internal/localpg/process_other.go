//go:build !linux

package localpg

import "syscall"

// dieWithParent has no equivalent outside Linux.
func dieWithParent(*syscall.SysProcAttr) {}
