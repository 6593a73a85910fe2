package libpq

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os/user"
	"strconv"
	"syscall"
	"time"
)

// Timeout bounds an attempt on one server. Where libpq would wait for ever, it is ten seconds.
func (a *Address) Timeout() time.Duration { return a.all.seconds("connect_timeout", 10) }

func (k keywords) seconds(keyword string, fallback int) time.Duration {
	return time.Duration(cmp.Or(max(k.number(keyword), 0), fallback)) * time.Second
}

// Dialer has the address's socket options. By default it notices within half a minute that an idle peer has vanished.
func (a *Address) Dialer() *net.Dialer {
	k := a.all
	dialer := &net.Dialer{Timeout: a.Timeout(), KeepAlive: -1}
	if k["keepalives"] == "" || k.number("keepalives") != 0 {
		dialer.KeepAliveConfig = net.KeepAliveConfig{
			Enable: true, Idle: k.seconds("keepalives_idle", 10), Interval: k.seconds("keepalives_interval", 5),
			Count: cmp.Or(max(k.number("keepalives_count"), 0), 3),
		}
	}
	return dialer
}

// Connected applies the settings that need an open socket: tcp_user_timeout and requirepeer.
func (a *Address) Connected(conn net.Conn) error {
	milliseconds, peer := a.all.number("tcp_user_timeout"), a.all["requirepeer"]
	_, local := conn.(*net.UnixConn)
	switch {
	case local && peer != "":
		return control(conn, func(fd int) error { return requirePeer(fd, peer) })
	case !local && milliseconds > 0:
		return control(conn, func(fd int) error { return setUserTimeout(fd, milliseconds) })
	}
	return nil
}

func control(conn net.Conn, use func(fd int) error) error {
	socket, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = socket.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

func requirePeer(fd int, want string) error {
	id, err := peerID(fd)
	if err != nil {
		return fmt.Errorf("requirepeer: %w", err)
	}
	account, err := user.LookupId(strconv.Itoa(int(id)))
	if err != nil {
		return fmt.Errorf("requirepeer: %w", err)
	}
	if account.Username != want {
		return &SettingError{"requirepeer", fmt.Sprintf("is %q, and the server runs as %q", want, account.Username),
			"check whose socket that is"}
	}
	return nil
}
