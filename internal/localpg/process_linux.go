package localpg

import "syscall"

// dieWithParent asks for an immediate shutdown if this process is killed.
func dieWithParent(attributes *syscall.SysProcAttr) { attributes.Pdeathsig = syscall.SIGQUIT }
