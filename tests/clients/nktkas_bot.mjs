// Trades through the gateway with unmodified @nktkas/hyperliquid, and prints what it saw as JSON.
import * as hl from "@nktkas/hyperliquid";
import { privateKeyToAccount } from "viem/accounts";
import { WebSocket } from "ws";

globalThis.WebSocket ??= WebSocket; // built in from Node.js 22

const { GATEWAY_URL, CLIENT_KEY } = process.env;
const wallet = privateKeyToAccount(CLIENT_KEY);
const user = wallet.address; // the gateway answers for the account
const socket = new hl.WebSocketTransport({ url: `${GATEWAY_URL.replace("http", "ws")}/ws` });
const transport = process.argv[2] === "http" ? new hl.HttpTransport({ apiUrl: GATEWAY_URL }) : socket;
const info = new hl.InfoClient({ transport });
const exchange = new hl.ExchangeClient({ transport, wallet });
const subscriptions = new hl.SubscriptionClient({ transport: socket });

const seen = { fills: [], statuses: [] };
const failure = (promise) => promise.then(() => null, (error) => error.message);
await subscriptions.orderUpdates({ user }, (updates) => {
  seen.statuses.push(...updates.map(({ status }) => status));
});
await subscriptions.userFills({ user }, ({ fills }) => {
  seen.fills.push(...fills.map(({ dir }) => dir));
});
seen.badCoin = await failure(subscriptions.l2Book({ coin: "ETHH" }, () => {}));

const a = (await info.meta()).universe.findIndex(({ name }) => name === "ETH");
const market = (b, p) => ({ a, b, p, s: "0.2", r: !b, t: { limit: { tif: "FrontendMarket" } } });
const trigger = (tpsl, p) => ({
  a, b: false, p, s: "0.2", r: true, t: { trigger: { isMarket: true, triggerPx: p, tpsl } },
});
const stopOid = async () =>
  (await info.frontendOpenOrders({ user })).find((o) => o.orderType === "Stop Market").oid;

seen.mid = Number((await info.allMids()).ETH);
seen.bareEntry = await failure(exchange.order({ orders: [market(true, "3150")], grouping: "na" }));
const orders = [market(true, "3150"), trigger("sl", "2940"), trigger("tp", "3300")];
seen.bracket = (await exchange.order({ orders, grouping: "normalTpsl" })).response.data.statuses;
seen.held = (await info.clearinghouseState({ user })).assetPositions[0].position.szi;
seen.loosened = await failure(exchange.modify({ oid: await stopOid(), order: trigger("sl", "2900") }));
await exchange.modify({ oid: await stopOid(), order: trigger("sl", "2960"), a: true });
await exchange.cancel({ cancels: [{ a, o: await stopOid() }] });
await exchange.order({ orders: [market(false, "2850")], grouping: "na" });

for (let tries = 0; seen.fills.length < 2 && tries < 200; tries++) {
  await new Promise((resolve) => setTimeout(resolve, 50));
}
console.log(JSON.stringify(seen));
await socket.close();
