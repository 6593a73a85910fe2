// Package proxy stands between a client and a server on loopback, and makes
// the connection slow, silent or broken, or counts its round trips.
//
// Invariant: the bytes that it does deliver arrive whole and in order.
package proxy

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkBytes = 64 << 10

	// chunksInFlight bounds one direction's buffer, as a TCP window would.
	chunksInFlight = 256
)

// Proxy forwards its own port to another.
type Proxy struct {
	Port int

	// CutSilentAfter ends a silent connection for the server alone, as its keepalives would. 0 is never.
	CutSilentAfter time.Duration

	serverPort int
	listener   *net.TCPListener
	delay      atomic.Int64 // a time.Duration
	chain      atomic.Pointer[Chain]
	work       sync.WaitGroup

	mu       sync.Mutex
	open     map[*route]bool
	refusing bool
	vanished bool
	cues     map[string]Direction
}

// Direction is one or both ways through the proxy.
type Direction int32

// The directions.
const (
	ToServer Direction = 1 << iota
	ToClient
	BothWays = ToServer | ToClient
)

// route is one client's connection.
type route struct {
	silent atomic.Int32 // a Direction
	broken context.Context
	cut    func()

	expired context.Context // the server has given up
	expire  func()
}

// New starts a proxy for a port on loopback.
func New(serverPort int) (*Proxy, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	p := &Proxy{Port: listener.Addr().(*net.TCPAddr).Port, serverPort: serverPort, listener: listener, open: map[*route]bool{}}
	p.cues = map[string]Direction{}
	p.CountIn(&Chain{})
	p.work.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil { // Close was called
				return
			}
			p.work.Go(func() { p.serve(client) })
		}
	})
	return p, nil
}

// Via turns a URL of the server into one that leads through the proxy.
func (p *Proxy) Via(url string) string {
	return strings.Replace(url, fmt.Sprintf(":%d/", p.serverPort), fmt.Sprintf(":%d/", p.Port), 1)
}

// SetRoundTrip delays each direction by half of d. It does not limit throughput.
func (p *Proxy) SetRoundTrip(d time.Duration) { p.delay.Store(int64(d / 2)) }

// CountIn makes new connections count their round trips in chain, which several proxies may share.
func (p *Proxy) CountIn(chain *Chain) { p.chain.Store(chain) }

// Cut breaks every connection, and turns new ones away until Mend.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = true
	for r := range p.open {
		r.cut()
	}
}

// Silence makes the connections that are open now carry nothing more in a direction, not even their own end.
// That lasts until they are cut. New connections work.
func (p *Proxy) Silence(direction Direction) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r := range p.open {
		p.silence(r, direction)
	}
}

// SilenceAt is Silence for the first connection whose client sends a text, which must not be encrypted.
// If the direction includes ToServer, that text is lost too.
func (p *Proxy) SilenceAt(text string, direction Direction) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cues[text] = direction
}

// Unheard lists the texts that SilenceAt still waits for.
func (p *Proxy) Unheard() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Sorted(maps.Keys(p.cues))
}

func (p *Proxy) listenForCues(r *route, data []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for text, direction := range p.cues {
		if bytes.Contains(data, []byte(text)) {
			p.silence(r, direction)
			delete(p.cues, text)
		}
	}
}

func (p *Proxy) silence(r *route, direction Direction) {
	if r.silent.Or(int32(direction)) == 0 && p.CutSilentAfter > 0 {
		time.AfterFunc(p.CutSilentAfter, r.expire)
	}
}

// Vanish silences every connection in both directions, and until Mend the new ones too.
func (p *Proxy) Vanish() {
	p.mu.Lock()
	p.vanished = true
	p.mu.Unlock()
	p.Silence(BothWays)
}

// Mend lets new connections through again, after Cut or Vanish.
func (p *Proxy) Mend() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing, p.vanished = false, false
}

// Close stops the proxy.
func (p *Proxy) Close() {
	p.listener.Close()
	p.Cut()
	p.work.Wait()
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	r := &route{}
	r.broken, r.cut = context.WithCancel(context.Background())
	r.expired, r.expire = context.WithCancel(r.broken)
	defer p.forget(r)
	if !p.admit(r) {
		return
	}
	server, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: p.serverPort})
	if err != nil {
		return
	}
	asked, answered := p.chain.Load().follow()
	var directions sync.WaitGroup
	directions.Go(func() {
		p.forward(client, server, asked, func(data []byte) bool {
			p.listenForCues(r, data)
			return r.passes(ToServer)
		})
	})
	directions.Go(func() { p.forward(server, client, answered, func([]byte) bool { return r.passes(ToClient) }) })
	context.AfterFunc(r.broken, func() { client.Close() })
	context.AfterFunc(r.expired, func() {
		r.silent.Store(int32(BothWays))
		server.Close()
	})
	directions.Wait()
}

// passes blocks for as long as a direction is silent, and reports whether it is open.
func (r *route) passes(direction Direction) bool {
	if r.silent.Load()&int32(direction) != 0 {
		<-r.broken.Done()
	}
	return r.broken.Err() == nil
}

func (p *Proxy) admit(r *route) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[r] = true
	if p.vanished {
		p.silence(r, BothWays)
	}
	return !p.refusing
}

func (p *Proxy) forget(r *route) {
	r.cut()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.open, r)
}

type chunk struct {
	data []byte
	due  time.Time
}

// forward copies until either end fails, and then closes the receiver. It calls heard before it passes bytes on.
func (p *Proxy) forward(from, to net.Conn, heard func(), passes func([]byte) bool) {
	inFlight := make(chan chunk, chunksInFlight)
	go func() {
		defer close(inFlight)
		buffer := make([]byte, chunkBytes)
		for {
			n, err := from.Read(buffer)
			if !passes(buffer[:n]) || err != nil {
				return
			}
			heard()
			delay := time.Duration(p.delay.Load())
			inFlight <- chunk{append([]byte(nil), buffer[:n]...), time.Now().Add(delay)}
			if delay > 0 && n < chunkBytes/4 {
				// Let small writes gather, or they would fill the window long before their bytes do.
				time.Sleep(delay / 50)
			}
		}
	}()
	for c := range inFlight {
		time.Sleep(time.Until(c.due))
		if _, err := to.Write(c.data); err != nil {
			from.Close() // ends the reader, whose last chunks this loop then drops
		}
	}
	to.Close()
}
