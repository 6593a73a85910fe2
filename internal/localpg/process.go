package localpg

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"sync"
	"syscall"
)

// owner is who runs the servers: nil for the present user. PostgreSQL refuses to run as root.
var owner = sync.OnceValues(func() (*syscall.Credential, error) {
	if os.Geteuid() != 0 {
		return nil, nil
	}
	for _, name := range []string{"postgres", "nobody"} {
		account, err := user.Lookup(name)
		if err != nil {
			continue
		}
		uid, errUser := strconv.ParseUint(account.Uid, 10, 32)
		gid, errGroup := strconv.ParseUint(account.Gid, 10, 32)
		return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}, errors.Join(errUser, errGroup)
	}
	return nil, errors.New("PostgreSQL does not run as root, and there is no user postgres or nobody; run this as an ordinary user")
})

// Command prepares a program to run as the servers' owner, in the server's
// folder. A bare name is one of PostgreSQL's programs.
func (s *Server) Command(ctx context.Context, program string, arguments ...string) *exec.Cmd {
	if !os.IsPathSeparator(program[0]) {
		program = s.Install.Path(program)
	}
	cmd := exec.CommandContext(ctx, program, arguments...)
	cmd.Dir = s.Dir
	cmd.Env = []string{"LC_ALL=C", "TZ=UTC", "PATH=" + os.Getenv("PATH")}
	credential, err := owner()
	cmd.Err = errors.Join(cmd.Err, err)
	cmd.SysProcAttr = Detached()
	cmd.SysProcAttr.Credential = credential
	return cmd
}

// Detached keeps a terminal's Ctrl-C away from a child, so that clean-up happens
// in order. Where the system can, it still ends the child if this process is killed.
func Detached() *syscall.SysProcAttr {
	attributes := &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(attributes)
	return attributes
}

// Run is Command, run to its end.
func (s *Server) Run(ctx context.Context, program string, arguments ...string) error {
	if output, err := s.Command(ctx, program, arguments...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", program, err, output)
	}
	return nil
}

// TempRoot is where servers keep their files; "" is the usual temporary folder.
var TempRoot string

func ownedTempDir() (string, error) {
	credential, err := owner()
	if err != nil {
		return "", err
	}
	dir, err := os.MkdirTemp(TempRoot, "waybill-pg-")
	if err != nil || credential == nil {
		return dir, err
	}
	return dir, os.Chown(dir, int(credential.Uid), int(credential.Gid))
}
