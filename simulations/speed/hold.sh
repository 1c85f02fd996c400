#!/bin/bash
# Opens $1 connections with a request on each, holds them until it reads a line, and uses them again.
ulimit -n 16384
node -e '
const get = (socket) => new Promise((done, fail) => {
    socket.once("data", (data) => data.includes(" 200 ") ? done(socket) : fail(new Error(data)));
    socket.write("HEAD /small HTTP/1.1\r\nHost: api.example.test\r\n\r\n");
});
(async () => {
    const sockets = [], secureContext = tls.createSecureContext();
    while (sockets.length < process.argv[1]) {
        sockets.push(await get(tls.connect(443, "api.example.test", { servername: "api.example.test", secureContext })));
    }
    console.log("all are open");
    await events.once(process.stdin, "data");
    for (const socket of sockets) await get(socket);
    console.log("all still work");
    process.exit();
})();' "$1"
