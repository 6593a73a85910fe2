package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"waybill/internal/localpg"
)

// takeover times the first change to arrive after the owner of a reader is killed, or frozen.
func takeover(ctx context.Context, e *env) error {
	etcd, err := e.startEtcd(ctx)
	if err != nil {
		return err
	}
	r, err := e.ownSource(ctx, "CREATE TABLE mark (id int PRIMARY KEY, n bigint); INSERT INTO mark VALUES (1, 0)")
	if err != nil {
		return err
	}
	if _, err := r.once(ctx); err != nil {
		return err
	}
	for _, cluster := range []struct{ name, yaml string }{{"without etcd", ""}, {"with etcd", "etcd: [" + etcd + "]"}} {
		file := filepath.Join(e.dir, "takeover.yaml")
		text := fmt.Sprintf("sites: {a: %q, b: %q}\nlinks: {dr: {from: a, to: b}}\n%s\n", r.from.url(), r.to.url(), cluster.yaml)
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			return err
		}
		for _, fault := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
			var gaps []time.Duration
			for range e.runs {
				s, err := r.loseOwner(ctx, file, fault)
				if err != nil {
					return err
				}
				gaps = append(gaps, s.elapsed)
			}
			what := map[syscall.Signal]string{syscall.SIGKILL: "killed", syscall.SIGSTOP: "frozen"}[fault]
			e.atMost(fmt.Sprintf("%s, owner %s", cluster.name, what), median(gaps).Seconds(), " s", 10)
		}
	}
	return errors.Join(r.unlink(ctx), r.from.drop(ctx))
}

func (r replica) loseOwner(ctx context.Context, file string, fault syscall.Signal) (s sample, err error) {
	nodes := map[string]*process{}
	defer func() {
		for _, node := range nodes {
			_ = node.cmd.Process.Signal(syscall.SIGCONT) // a killed one is past both signals
			_, _ = node.stop()
		}
	}()
	for _, name := range []string{"first", "second"} {
		node, err := r.e.start(ctx, "run", "-c", file, "--node", name, "--listen", "off")
		if err != nil {
			return s, err
		}
		nodes[name] = node
		if err := r.awaitMark(ctx); err != nil {
			return s, err
		}
	}
	// By then the second node has joined, and the two have agreed on an owner.
	const settled = " FROM waybill.job_status WHERE state = 'streaming' AND seen_at > since + interval '3 s'"
	var owner string
	if err := errors.Join(r.to.await(ctx, "SELECT count(*) = 1"+settled), r.to.scan(ctx, "SELECT owner"+settled, &owner)); err != nil {
		return s, err
	}
	return timed(func() error { return errors.Join(nodes[owner].cmd.Process.Signal(fault), r.awaitMark(ctx)) })
}

func (e *env) startEtcd(ctx context.Context) (url string, err error) {
	client, errClient := localpg.FreePort()
	peer, errPeer := localpg.FreePort()
	url, peerURL := fmt.Sprintf("http://127.0.0.1:%d", client), fmt.Sprintf("http://127.0.0.1:%d", peer)
	cmd := exec.CommandContext(ctx, "etcd", "--data-dir", filepath.Join(e.dir, "etcd"), "--listen-client-urls", url, "--advertise-client-urls", url,
		"--listen-peer-urls", peerURL, "--initial-advertise-peer-urls", peerURL, "--initial-cluster", "default="+peerURL)
	if err := errors.Join(errClient, errPeer, cmd.Start()); err != nil {
		return "", err
	}
	e.atEnd(func() error {
		err := cmd.Process.Kill()
		_ = cmd.Wait() // it reports the signal
		return err
	})
	return url, nil
}
