-- Publishes "1" on each channel. Input: channels. Returns nothing.
for _, channel in ipairs(input[1]) do publish(channel, '1') end
