package libpq

import "golang.org/x/sys/unix"

// setUserTimeout does nothing, as in libpq: macOS has no such option.
func setUserTimeout(_, _ int) error { return nil }

func peerID(fd int) (uint32, error) {
	peer, err := unix.GetsockoptXucred(fd, unix.SOL_LOCAL, unix.LOCAL_PEERCRED)
	if err != nil {
		return 0, err
	}
	return peer.Uid, nil
}
