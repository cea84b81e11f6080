# The gateway enforces this: `backstay agent add chart-trader --policy policy.yaml`.

allowed_markets: [BTC, ETH]
max_risk_per_trade_usd: 10
max_portfolio_risk_usd: 20
max_daily_loss_usd: 30
max_trades_per_day: 6
min_reward_to_risk: 1.5
max_leverage: 3
loss_decay_minutes: 120
