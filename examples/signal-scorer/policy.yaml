# The gateway enforces this: `backstay agent add signal-scorer --policy policy.yaml`.

allowed_markets: [BTC, ETH]
max_risk_per_trade_usd: 5
max_portfolio_risk_usd: 15
max_daily_loss_usd: 15
max_trades_per_day: 10
max_leverage: 3
