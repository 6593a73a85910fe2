package console

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"

	"waybill/internal/config"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/pgtest"
)

// browser is a Chromium tab. A script error or an outside request fails the test.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func openBrowser(t *testing.T) *browser {
	options := []chromedp.ExecAllocatorOption{chromedp.Headless, chromedp.DisableGPU, chromedp.NoFirstRun, chromedp.WSURLReadTimeout(pgtest.Patience),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0)}
	for _, flag := range []string{"disable-quic", "disable-background-networking", "disable-component-update", "disable-sync", "disable-dev-shm-usage"} {
		options = append(options, chromedp.Flag(flag, true))
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*pgtest.Patience)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	pgtest.Must(t, chromedp.Do(ctx))

	messages, requests := chromedp.Console(ctx), chromedp.Events(ctx, network.RequestWillBeSent)
	var listening sync.WaitGroup
	listening.Go(func() {
		for message, err := range messages {
			if err == nil && message.Source != "network" {
				t.Errorf("the browser complained: %s", message)
			}
		}
	})
	listening.Go(func() {
		for event, err := range requests {
			if err == nil && !strings.Contains(event.Request.URL, "127.0.0.1:") {
				t.Errorf("the page asked for %s", event.Request.URL)
			}
		}
	})
	t.Cleanup(func() { cancel(); listening.Wait() })
	return &browser{t, ctx}
}

func (b *browser) do(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	pgtest.Must(b.t, chromedp.Do(b.ctx, actions...))
}

func (b *browser) value(script string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+script+")"))
	pgtest.Must(b.t, err)
	return value
}

func (b *browser) awaitText(selector string, wanted ...string) {
	b.t.Helper()
	pgtest.Eventually(b.t, func() error {
		text := b.value(fmt.Sprintf("document.querySelector(%q)?.textContent", selector))
		for _, want := range wanted {
			if !strings.Contains(text, want) {
				return fmt.Errorf("%s lacks %q in %q", selector, want, text)
			}
		}
		return nil
	})
}

func (b *browser) display(width int64, scheme string) {
	b.do(chromedp.EmulateViewport(width, 800))
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia,
		emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}})
	pgtest.Must(b.t, err)
}

// screenshot saves the page if WAYBILL_SCREENSHOTS names a folder.
func (b *browser) screenshot(name string) {
	if dir := os.Getenv("WAYBILL_SCREENSHOTS"); dir != "" {
		image, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		pgtest.Must(b.t, err)
		pgtest.Must(b.t, os.WriteFile(filepath.Join(dir, name+".png"), image, 0o644))
	}
}

func TestThePageShowsWhereAndWhy(t *testing.T) {
	url, _ := serve(t, config.Console{Token: "s3cret"}, troubled())
	b := openBrowser(t)
	b.display(1200, "light")
	b.do(chromedp.Navigate(strings.Replace(url, "://", "://me:s3cret@", 1)))
	b.awaitText(".verdict", "4 problems need you", "link dr is diverged: 3 rows differ in "+markup, "cannot reach etcd")
	b.awaitText("#site-west", "w1 → w3", "copying", "40 of about 100 rows", "3,0003 MiB", "w31unknownunknown")
	b.awaitText("#node-alpha", "Restartsreader/dr/e1running")
	b.awaitText("#group-logs", "cannot connect to attic")
	b.awaitText("#topic-reminders", "mailer", "5M", "failing", "18014398509481985", "order-7", "503 Service Unavailable", "1 of 2")
	b.awaitText("#link-dr", "3 of 12 tables", "1,234 of about 5,000 rows", "90 s left", "limit 8 GiB", "DROP COLUMN note", "Not ready")
	b.awaitText("#link-dr", "What it stores is shown as of 2", "5 h ago")
	b.awaitText("#link-dr .large", "e1/7731", "public.payment: 16,049 deleted", "There are more")
	b.awaitText("#link-away", "Rows appliedunknown", "Retained WALunknown", "attic…urt-a", "attic…urt-b")
	b.awaitText("#group-metrics", "Cold files2", "86,400")
	if got := b.value(`[...document.querySelectorAll("#link-dr .cell > span")].map((cell) => cell.textContent)`); got != "w1 verified,w2 differs,w3 unverified" {
		t.Errorf("the ranges read %s", got)
	}

	b.do(chromedp.Click(chromedp.CSS("#link-dr .cell.bad")), chromedp.Click(chromedp.CSS("#group-metrics .cell.warn")))
	b.awaitText("#link-dr .details", "1 missing, 2 changed", "(id)=(7)", "(id)=("+markup+")", "and 1 more")
	b.awaitText("#group-metrics .details", "5 rows have no series")
	if got := b.value(`document.querySelectorAll("main img").length`); got != "0" {
		t.Errorf("names became %s elements", got)
	}
	b.screenshot("troubled")

	const background = "getComputedStyle(document.body).backgroundColor"
	light := b.value(background)
	b.display(375, "dark")
	if b.value(background) == light {
		t.Errorf("the dark page is %s too", light)
	}
	if got := b.value("document.documentElement.scrollWidth - document.documentElement.clientWidth"); got != "0" {
		t.Errorf("on a phone the page is %s pixels too wide", got)
	}
	b.screenshot("phone-dark")
}

func TestThePageIsLiveAndSaysWhenItIsNot(t *testing.T) {
	var paused atomic.Bool
	var frozen sync.RWMutex
	freezable := func() node.Status {
		frozen.RLock()
		defer frozen.RUnlock()
		return quietNode()
	}
	url, stop := serve(t, config.Console{}, sources{node: freezable, links: []source[health.Status]{linkSource(func(context.Context) health.Status {
		l := healthyLink()
		if paused.Load() {
			l.State, l.Reason = health.Paused, "run waybill resume"
		}
		return l
	})}})
	b := openBrowser(t)
	b.display(1200, "dark")
	b.do(chromedp.Navigate(url))
	b.awaitText("main", "Your data is safe", "no groups and no topics")
	b.do(chromedp.Click(chromedp.CSS(".cell")))
	b.awaitText("figure.chart", "20 ms")
	b.screenshot("healthy-dark")

	// The tab is as good as in the background: it is hidden, and only a worker's timers still run.
	b.value(`Object.defineProperty(document, "hidden", {value: true}), [...Array(1000).keys()].forEach(clearInterval)`)
	frozen.Lock()
	thaw := sync.OnceFunc(frozen.Unlock)
	defer thaw()
	b.awaitText(".verdict", "This node is not answering", "Every state is unknown")
	b.screenshot("frozen")
	if got := b.value(`document.title + document.querySelectorAll("main .good:not(.legend *)").length + /healthy|streaming|just now/.test(main.innerText)`); got != "(?) Waybill0false" {
		t.Errorf("the title, the green things, and any reassurance: %s", got)
	}
	earlier := b.value(`document.querySelector("time").textContent`)
	pgtest.Eventually(t, func() error {
		if b.value(`document.querySelector("time").textContent`) == earlier {
			return fmt.Errorf("an age stays at %s", earlier)
		}
		return nil
	})
	thaw()
	b.awaitText(".verdict", "Your data is safe")

	paused.Store(true)
	b.awaitText(".verdict", "1 thing to watch", "is paused: run waybill resume")
	b.awaitText(".details", "was equal")
	if got := b.value("document.activeElement.className"); got != "cell good" {
		t.Errorf("an update moved the focus to %q", got)
	}

	stop()
	b.awaitText(".verdict", "This node is not answering")
	b.awaitText(".stale", "east → west")
	b.screenshot("offline")
}
