// Package proxy stands between a client and a server on loopback, and makes
// the connection slow or broken, or counts its round trips.
//
// Invariant: the bytes that it does deliver arrive whole and in order.
package proxy

import (
	"fmt"
	"net"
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

	serverPort int
	listener   *net.TCPListener
	delay      atomic.Int64 // a time.Duration
	chain      atomic.Pointer[Chain]
	work       sync.WaitGroup

	mu       sync.Mutex
	open     map[net.Conn]bool
	refusing bool
}

// New starts a proxy for a port on loopback.
func New(serverPort int) (*Proxy, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	p := &Proxy{Port: listener.Addr().(*net.TCPAddr).Port, serverPort: serverPort, listener: listener, open: map[net.Conn]bool{}}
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
	for conn := range p.open {
		conn.Close()
	}
}

// Mend undoes Cut.
func (p *Proxy) Mend() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.refusing = false
}

// Close stops the proxy.
func (p *Proxy) Close() {
	p.listener.Close()
	p.Cut()
	p.work.Wait()
}

func (p *Proxy) serve(client net.Conn) {
	defer p.forget(client)
	if !p.admit(client) {
		return
	}
	server, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: p.serverPort})
	if err != nil {
		return
	}
	defer p.forget(server)
	if !p.admit(server) {
		return
	}
	asked, answered := p.chain.Load().follow()
	var directions sync.WaitGroup
	directions.Go(func() { p.forward(client, server, asked) })
	directions.Go(func() { p.forward(server, client, answered) })
	directions.Wait()
}

func (p *Proxy) admit(conn net.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[conn] = true
	return !p.refusing
}

func (p *Proxy) forget(conn net.Conn) {
	conn.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.open, conn)
}

type chunk struct {
	data []byte
	due  time.Time
}

// forward copies until either end fails, and then closes the receiver. It calls heard before it passes bytes on.
func (p *Proxy) forward(from, to net.Conn, heard func()) {
	inFlight := make(chan chunk, chunksInFlight)
	go func() {
		defer close(inFlight)
		buffer := make([]byte, chunkBytes)
		for {
			n, err := from.Read(buffer)
			if err != nil {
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
