package lease

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const formatVersion = 1

// session is one node's presence in etcd, which holds two kinds of key:
//
//	PREFIX/nodes/ID  a member, for as long as its lease lives
//	PREFIX/plan      the plan, which any member brings up to date by compare-and-swap
type session struct {
	cluster Cluster
	self    member
	client  *etcd.Client // nil until connected
	lease   etcd.LeaseID
}

// view is the cluster at one revision.
type view struct {
	members      map[string]member
	plan         plan
	planRevision int64
}

func (s *session) id() string          { return fmt.Sprintf("%x", int64(s.lease)) }
func (s *session) nodesPrefix() string { return s.cluster.Prefix + "/nodes/" }
func (s *session) planKey() string     { return s.cluster.Prefix + "/plan" }

// round renews the lease, updates the plan if it is stale, and returns this node's share.
func (s *session) round(ctx context.Context) (Share, error) {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	share, err := s.exchange(ctx)
	if err != nil && !errors.Is(ctx.Err(), context.Canceled) {
		s.disconnect() // a new client has a fresh token, and no long back-off
	}
	return share, err
}

func (s *session) exchange(ctx context.Context) (Share, error) {
	if err := s.connect(); err != nil {
		return Share{}, fmt.Errorf("connect: %w", err)
	}
	if err := s.renew(ctx); err != nil {
		return Share{}, fmt.Errorf("renew the lease: %w", err)
	}
	for {
		v, err := s.read(ctx)
		if err != nil {
			return Share{}, fmt.Errorf("read the plan: %w", err)
		}
		if _, joined := v.members[s.id()]; !joined {
			err = s.join(ctx)
		} else if next := assign(v.plan.Owners, v.members); !maps.Equal(next, v.plan.Owners) {
			err = s.propose(ctx, v, next)
		} else {
			return v.shareOf(s.id()), nil
		}
		if err != nil {
			return Share{}, fmt.Errorf("update the plan: %w", err)
		}
	}
}

func (s *session) connect() (err error) {
	if s.client != nil {
		return nil
	}
	c := s.cluster
	config := etcd.Config{
		Endpoints: c.Endpoints, Username: c.Username, Password: c.Password, DialTimeout: roundTimeout, Logger: zap.NewNop(),
	}
	if c.TLS.Any() {
		if config.TLS, err = c.TLS.Load(); err != nil {
			return err
		}
	}
	s.client, err = etcd.New(config)
	return err
}

func (s *session) renew(ctx context.Context) error {
	if s.lease != etcd.NoLease {
		if _, err := s.client.KeepAliveOnce(ctx, s.lease); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		}
		slog.Warn("this node's lease in etcd ran out; joining again")
	}
	granted, err := s.client.Grant(ctx, int64(timeToLive/time.Second))
	if err == nil {
		s.lease = granted.ID
	}
	return err
}

func (s *session) read(ctx context.Context) (view, error) {
	response, err := s.client.Get(ctx, s.cluster.Prefix+"/", etcd.WithPrefix())
	if err != nil {
		return view{}, err
	}
	v := view{members: map[string]member{}}
	for _, pair := range response.Kvs {
		if id, isMember := strings.CutPrefix(string(pair.Key), s.nodesPrefix()); isMember {
			var m member
			err = decode(pair.Value, &m, &m.Version)
			v.members[id] = m
		} else if string(pair.Key) == s.planKey() {
			err = decode(pair.Value, &v.plan, &v.plan.Version)
			v.planRevision = pair.ModRevision
		}
		if err != nil {
			return view{}, fmt.Errorf("key %s: %w", pair.Key, err)
		}
	}
	return v, nil
}

func decode[T member | plan](data []byte, into *T, version *int) error {
	if err := json.Unmarshal(data, into); err != nil {
		return err
	}
	if *version != formatVersion {
		return fmt.Errorf("it has format %d, and this program knows %d; upgrade Waybill", *version, formatVersion)
	}
	return nil
}

func (s *session) join(ctx context.Context) error {
	data, err := json.Marshal(s.self)
	if err == nil {
		_, err = s.client.Put(ctx, s.nodesPrefix()+s.id(), string(data), etcd.WithLease(s.lease))
	}
	return err
}

// propose stores a plan unless another member was faster. The next read tells which.
func (s *session) propose(ctx context.Context, v view, owners map[string]string) error {
	data, err := json.Marshal(plan{Version: formatVersion, Owners: owners})
	if err == nil {
		unchanged := etcd.Compare(etcd.ModRevision(s.planKey()), "=", v.planRevision)
		_, err = s.client.Txn(ctx).If(unchanged).Then(etcd.OpPut(s.planKey(), string(data))).Commit()
	}
	return err
}

func (v view) shareOf(id string) Share {
	var share Share
	for job, owner := range v.plan.Owners {
		if owner == id {
			share.Jobs = append(share.Jobs, job)
		}
	}
	for _, m := range v.members {
		share.Nodes = append(share.Nodes, m.Node)
	}
	slices.Sort(share.Jobs)
	slices.Sort(share.Nodes)
	return share
}

// leave gives up the lease, so that the others need not wait for it to run out.
func (s *session) leave() {
	if s.client != nil && s.lease != etcd.NoLease {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		if _, err := s.client.Revoke(ctx, s.lease); err != nil {
			slog.Warn("could not give up the lease in etcd; it will run out", "error", err)
		}
	}
	s.disconnect()
}

func (s *session) disconnect() {
	if s.client != nil {
		_ = s.client.Close() // it reports only that the client's context ended
		s.client = nil
	}
}
