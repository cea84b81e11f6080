# yaml-language-server: $schema=policy.schema.json
#
# For bots that send an entry without a stop, such as freqtrade or the SDK's `market_open`.
# A key that is left out takes its default, or in an agent's policy the account's value.

margin_mode: either             # the bot chooses

stops:
  mode: manage                  # the gateway attaches a stop to each entry that has none
  attach_distance_pct: 5        # this far away; the bot may then tighten it

# A stop 5% away and a cap of $25 allow a position of about $470. To allow more, move the stop
# nearer, or raise the caps in the account's policy.
# max_risk_per_trade_usd: 25
# max_portfolio_risk_usd: 100
