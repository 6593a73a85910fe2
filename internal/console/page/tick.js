// A browser slows a background tab's timers to one a minute, but not a worker's.
setInterval(() => postMessage(null), 500);
