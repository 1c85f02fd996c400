// The official SDK's client. It lists a server's tools and calls some, and prints each outcome.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const client = new Client({ name: "test", version: "1" });
const transport = new StreamableHTTPClientTransport(new URL(process.argv[2]));
await client.connect(transport);
const steps = {
  list: async () => (await client.listTools()).tools.map((tool) => tool.name),
  echo: () => client.callTool({ name: "echo", arguments: { message: "hello" } }),
  env: () => client.callTool({ name: "get-env", arguments: {} }),
  sum: () => client.callTool({ name: "get-sum", arguments: { a: 2, b: 3 } }),
  read: () => client.readResource({ uri: "demo://resource/dynamic/text/1" }),
  end: () => transport.terminateSession(),
};
for (const [name, step] of Object.entries(steps)) {
  console.log(name, await step().then((result) => `gave ${JSON.stringify(result)}`, (error) => `failed: ${error.message}`));
}
await client.close();
