package harness

import "golang.org/x/sys/unix"

// LimitFiles makes the process's writes fail beyond a file size, as on a full disk, and needs no root.
func (p *Process) LimitFiles(bytes uint64) error {
	if !p.Running() {
		return nil
	}
	return unix.Prlimit(p.cmd.Process.Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: bytes, Max: Unlimited}, nil)
}

// Unlimited lifts a limit.
const Unlimited = unix.RLIM_INFINITY
